"""Pure code that picks candidates, plans trials and weighs their evidence."""

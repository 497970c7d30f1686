"""What users write: SLAs, workloads and their units."""

"""What users ask for: a tune, a verification, a sweep or a prediction."""

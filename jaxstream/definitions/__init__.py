"""What users hold and call: `Rows`, `Batches`, and the functions that combine them."""

"""What is measured, and whose it is: the metric table, samples and windows."""

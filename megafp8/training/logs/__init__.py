"""What a run says: log lines, metrics, its pace, the start-up summary and traces."""

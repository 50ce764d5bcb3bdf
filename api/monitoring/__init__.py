"""What a running server shows of itself: logs, metrics and the dashboard."""

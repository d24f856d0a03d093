"""What a run reports: terminal, run folder, TensorBoard, endpoint and HTML page."""

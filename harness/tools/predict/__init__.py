"""Images in, detections out: what surrounds a YOLO model."""

"""The overlays: pages with burned-in findings, for viewers that show neither SR nor SEG."""

"""This package writes the overlays: pages with burned-in findings, for viewers without SR and SEG."""

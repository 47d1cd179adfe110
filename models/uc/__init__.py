"""Ulcerative colitis (UC) in colonoscopy stills."""

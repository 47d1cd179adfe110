"""This package looks for active ulcerative colitis (UC) in colonoscopy stills."""

"""Acetowhite areas in colposcopy stills."""

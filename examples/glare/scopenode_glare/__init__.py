"""This example of a ScopeNode plug-in outlines glare in gastroscopy stills."""

"""This package holds all of ScopeNode that faces the hospital."""

__version__ = "0.1.0"

# These name the software in associations and in file meta information (PS3.7 D.3.3.2).
IMPLEMENTATION_UID = "2.25.147695917632519236212066484385366067635"
IMPLEMENTATION_VERSION = f"ScopeNode {__version__}"[:16]

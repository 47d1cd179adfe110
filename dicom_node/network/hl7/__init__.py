"""This package speaks HL7 v2 over MLLP: results, orders and patients come in, and reports go out."""

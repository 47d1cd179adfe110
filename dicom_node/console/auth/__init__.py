"""The console's protection: who is asking, what they may do, and HTTPS."""

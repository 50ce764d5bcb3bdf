"""Speculative decoding. A draft is kept only if it is the token that is sampled, so drafts change no output."""

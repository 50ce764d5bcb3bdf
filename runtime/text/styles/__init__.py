"""Styles of tool call that one file holds: how each is found in a template, read from a reply and enforced."""

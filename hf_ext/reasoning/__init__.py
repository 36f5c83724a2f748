"""Reasoning formats, their state machine, the thinking budget and tool-call parsing."""

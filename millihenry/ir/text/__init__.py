"""The IR as text: its printer and its parser."""

"""The lab's processes."""

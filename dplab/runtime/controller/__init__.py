"""The controller, in the user's process. It imports torch only to pickle."""

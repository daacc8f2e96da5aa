"""`dplab doctor`: whether a machine is healthy, and whether dplab measures rightly on it."""

"""The kernel's side: worker processes and the runs made on them."""

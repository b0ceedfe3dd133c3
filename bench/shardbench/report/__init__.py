"""What people see. `content/` decides what is said, and the terminal, the page and W&B only render it."""

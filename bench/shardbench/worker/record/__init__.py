"""The recorder of steps, phases and peaks, and the monitors that it reads outside the timed step."""

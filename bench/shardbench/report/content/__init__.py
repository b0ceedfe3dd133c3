"""What a report says, as plain rows and sentences. `report.py` puts the parts together."""

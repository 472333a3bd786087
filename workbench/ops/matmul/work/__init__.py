"""What each kernel asks of its busiest SM, resource by resource. `costs.py` puts a price on each item."""

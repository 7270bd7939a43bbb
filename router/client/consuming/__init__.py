"""Taking jobs from a subscription, and settling them."""

"""The node's background work: analysis processes and their supervisors, deliveries, and drift monitoring."""

"""What a run's owner does once it is published: amending it, inviting, and naming its successor."""

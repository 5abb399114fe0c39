"""Who a peer is: its name, its domain, and what is known of it from outside the site."""

"""Running the roles as services on separate machines: their folders, joining, and a site's models."""

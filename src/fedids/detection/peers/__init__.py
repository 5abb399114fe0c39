"""What is known of a peer from outside the site's traffic: maintained lists, databases and other sites."""

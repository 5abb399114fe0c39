"""From incidents to blocks that expire: proposals, guards, decisions and enforcers."""

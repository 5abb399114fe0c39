"""The behaviours that a host's own logs show. Each sees an event together with its `DETAIL`."""

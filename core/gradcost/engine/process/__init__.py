"""An engine process, from the fork server that starts it to the result that it leaves."""

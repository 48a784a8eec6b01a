"""One line for each training framework: it sends heartbeats, and on a stop request saves and exits with 75."""

"""A campaign: generates cases, runs them in a pool, and keeps what it finds in a folder that it can resume from."""

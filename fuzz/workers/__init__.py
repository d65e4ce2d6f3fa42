"""The processes that run cases, here or on a Ray cluster. The fork server needs this file to import nothing."""

"""A Pool whose workers are on the nodes of a Ray cluster. Only the manager has the campaign's folder."""

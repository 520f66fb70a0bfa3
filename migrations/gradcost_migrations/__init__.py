"""Alembic migrations. `gradcost.service.store.migrate` runs them."""

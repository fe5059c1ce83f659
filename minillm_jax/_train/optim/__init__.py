"""AdamW, Muon and any optax transformation, behind one interface."""

"""Property testing: seeded cases, hypothesis strategies, oracles and assertions."""

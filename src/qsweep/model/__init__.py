"""The teacher-student problem: its settings, its instances and its losses."""

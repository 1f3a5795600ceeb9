"""The objective: a student, its teachers, and a weighted sum of loss terms."""

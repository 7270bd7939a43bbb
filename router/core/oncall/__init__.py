"""An operator's commands. Long ones go a step for each question, so none holds up the loop."""

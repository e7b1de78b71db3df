"""What looks into a whole definition: `explain`, and the rules that refuse a wrong one."""

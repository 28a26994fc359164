"""Which sample of a batch each element of a tensor belongs to, op by op.

owners.py has the representation, and flow.py and indexing.py a rule for each kind of op.
"""

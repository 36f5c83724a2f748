"""`hf-ext check`: does hf_ext compute the right thing on this machine?"""

name: custom
_target_: ???  # your class, as my_pkg.Ranker; its keys are added as in +model.hidden=64

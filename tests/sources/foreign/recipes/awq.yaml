default_stage:
  default_modifiers:
    AWQModifier:
      requires_calibration_data: true
      offload_device: !!python/object/apply:llmcompressor.sentinel.Sentinel [not_provided,
        venv/lib/python3.11/site-packages/llmcompressor/sentinel.py]
      duo_scaling: true
      n_grid: 20
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head, 're:.*mlp.gate$']
      scheme: W4A16_ASYM
      bypass_divisibility_checks: false
      requires_calibration_data: false

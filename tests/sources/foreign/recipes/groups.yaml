default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        most:
          targets: [Linear]
          weights:
            num_bits: 4
            type: !!python/object/apply:compressed_tensors.quantization.quant_args.QuantizationType [
              int]
            symmetric: false
            group_size: 32
            strategy: group
            dynamic: false
            observer: memoryless_minmax
          input_activations: null
          output_activations: null
          format: null
        down:
          targets: ['re:.*down_proj$']
          weights:
            num_bits: 8
            type: !!python/object/apply:compressed_tensors.quantization.quant_args.QuantizationType [
              int]
            symmetric: true
            group_size: null
            strategy: channel
            dynamic: false
            observer: memoryless_minmax
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head, 're:.*layers.0.mlp']
      bypass_divisibility_checks: false
      requires_calibration_data: false

# Made by `bf16 completions bash`. Do not edit.
_bf16() {
  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]}
  local flags='' valued='' file_flags='' first='' files=0 values='' operands=0 i
  # Bash makes a word of the = in --dtype=f16.
  if [[ $current == = ]]; then
    current=''
  elif [[ $previous == = ]]; then
    previous=${COMP_WORDS[COMP_CWORD-2]}
  fi
  case ${COMP_WORDS[1]} in
    encode)
      flags='--dtype --from-bits --table --plain --json --rounding --seed --ftz --via-f32 --help'
      valued='--dtype --from-bits --rounding --seed'
      file_flags=''
      first='' files=0
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2 f32' ;;
        --from-bits) values='f32 bf16 f16 e4m3 e5m2' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    decode)
      flags='--dtype --decimal --table --plain --json --help'
      valued='--dtype'
      file_flags=''
      first='' files=0
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2 f32' ;;
      esac
      ;;
    round)
      flags='--dtype --from-bits --json --rounding --seed --ftz --via-f32 --help'
      valued='--dtype --from-bits --rounding --seed'
      file_flags=''
      first='' files=0
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2 f32' ;;
        --from-bits) values='f32 bf16 f16 e4m3 e5m2' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    limits)
      flags='--dtype --json --help'
      valued='--dtype'
      file_flags=''
      first='' files=0
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2 f32 all' ;;
      esac
      ;;
    ops)
      flags='--json --help'
      valued=''
      file_flags=''
      first='bce bce_with_logits relu tanh elu square abs sqrt swish linear soft_relu mish logistic exp gelu_tanh gelu_erf log clip clip_v2 pow round hardsigmoid hardswish log_sigmoid add sub mul div div_count neg min max eq ne lt le gt ge isnan isinf isfinite log1p log10 sin cos tan floor ceil expm1 erf rsqrt reciprocal sum mean cumsum dot softmax log_softmax logsumexp rms_norm layer_norm sigmoid silu quick_gelu softplus gelu leaky_relu relu6 logsigmoid binary_cross_entropy binary_cross_entropy_with_logits' files=0
      ;;
    op)
      flags='--dtype --compute --alpha --beta --backward --grad --from-output --reduction --weight --pos-weight --axis --accumulate --eps --steps --out --max-ulp --rtol --atol --top --plot --force --json --rounding --seed --ftz --via-f32 --header --no-header --decimal-comma --no-decimal-comma --threads --help'
      valued='--dtype --compute --alpha --beta --grad --reduction --weight --pos-weight --axis --accumulate --eps --out --max-ulp --rtol --atol --top --plot --rounding --seed --threads'
      file_flags='--grad --weight --pos-weight --out --plot'
      first='bce bce_with_logits relu tanh elu square abs sqrt swish linear soft_relu mish logistic exp gelu_tanh gelu_erf log clip clip_v2 pow round hardsigmoid hardswish log_sigmoid add sub mul div div_count neg min max eq ne lt le gt ge isnan isinf isfinite log1p log10 sin cos tan floor ceil expm1 erf rsqrt reciprocal sum mean cumsum dot softmax log_softmax logsumexp rms_norm layer_norm sigmoid silu quick_gelu softplus gelu leaky_relu relu6 logsigmoid binary_cross_entropy binary_cross_entropy_with_logits' files=1
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2 u8 s8' ;;
        --compute) values='fused stepwise ideal' ;;
        --reduction) values='mean sum none' ;;
        --accumulate) values='f32 bf16' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    eval)
      flags='--dtype --compute --out --max-ulp --rtol --atol --top --plot --force --json --rounding --seed --ftz --via-f32 --header --no-header --decimal-comma --no-decimal-comma --threads --help'
      valued='--dtype --compute --out --max-ulp --rtol --atol --top --plot --rounding --seed --threads'
      file_flags='--out --plot'
      first='' files=1
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2' ;;
        --compute) values='fused stepwise ideal' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    check)
      flags='--got --dtype --compute --alpha --beta --backward --grad --from-output --reduction --weight --pos-weight --axis --accumulate --eps --steps --out --max-ulp --rtol --atol --top --plot --force --json --rounding --seed --ftz --via-f32 --header --no-header --decimal-comma --no-decimal-comma --threads --help'
      valued='--got --dtype --compute --alpha --beta --grad --reduction --weight --pos-weight --axis --accumulate --eps --out --max-ulp --rtol --atol --top --plot --rounding --seed --threads'
      file_flags='--got --grad --weight --pos-weight --out --plot'
      first='bce bce_with_logits relu tanh elu square abs sqrt swish linear soft_relu mish logistic exp gelu_tanh gelu_erf log clip clip_v2 pow round hardsigmoid hardswish log_sigmoid add sub mul div div_count neg min max eq ne lt le gt ge isnan isinf isfinite log1p log10 sin cos tan floor ceil expm1 erf rsqrt reciprocal sum mean cumsum dot softmax log_softmax logsumexp rms_norm layer_norm sigmoid silu quick_gelu softplus gelu leaky_relu relu6 logsigmoid binary_cross_entropy binary_cross_entropy_with_logits' files=1
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2 u8 s8' ;;
        --compute) values='fused stepwise ideal' ;;
        --reduction) values='mean sum none' ;;
        --accumulate) values='f32 bf16' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    compare)
      flags='--dtype --max-ulp --rtol --atol --top --plot --force --json --rounding --seed --ftz --via-f32 --header --no-header --decimal-comma --no-decimal-comma --threads --help'
      valued='--dtype --max-ulp --rtol --atol --top --plot --rounding --seed --threads'
      file_flags='--plot'
      first='' files=1
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    scan)
      flags='--dtype --update --top --json --rounding --seed --ftz --via-f32 --header --no-header --decimal-comma --no-decimal-comma --threads --help'
      valued='--dtype --update --top --rounding --seed --threads'
      file_flags=''
      first='' files=1
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    convert)
      flags='--dtype --overflow --force --json --rounding --seed --ftz --via-f32 --header --no-header --decimal-comma --no-decimal-comma --threads --help'
      valued='--dtype --overflow --rounding --seed --threads'
      file_flags=''
      first='' files=1
      case $previous in
        --dtype) values='bf16 f16 e4m3 e5m2 f32' ;;
        --overflow) values='refuse allow saturate' ;;
        --rounding) values='nearest-even nearest-away truncate up down stochastic' ;;
      esac
      ;;
    completions)
      flags='--help'
      valued=''
      file_flags=''
      first='bash zsh fish' files=0
      ;;
  esac
  for ((i = 2; i < COMP_CWORD; i++)); do
    [[ ${COMP_WORDS[i]} =~ ^(--|=$) || ${COMP_WORDS[i-1]} == = ]] && continue
    [[ " $valued " == *" ${COMP_WORDS[i-1]} "* ]] || operands=1
  done
  if ((COMP_CWORD == 1)); then
    values='encode decode round limits ops op eval check compare scan convert completions --help --version' files=0
  elif [[ " $valued " == *" $previous "* ]]; then
    files=0
    [[ " $file_flags " == *" $previous "* ]] && files=1
  elif [[ $current == -* ]]; then
    values=$flags files=0
  elif [[ -n $first ]] && ((!operands)); then
    values=$first files=0
  fi
  COMPREPLY=($(compgen -W "$values" -- "$current"))
  if ((files)); then
    compopt -o filenames 2>/dev/null
    while IFS= read -r i; do COMPREPLY+=("$i"); done < <(compgen -f -- "$current")
  fi
}
complete -F _bf16 bf16

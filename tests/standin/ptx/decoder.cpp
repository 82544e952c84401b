// Declarations, scopes, operands, branches and calls. The rest is in instructions/.
#include "ptx/decoder.hpp"

#include "instructions/instructions.hpp"

#include <charconv>
#include <unordered_map>

namespace standin {

namespace {

// NOLINTBEGIN(misc-no-recursion): calls are inlined, and initializers name other variables

Scalar number(uint64_t value) { return {Scalar::integer, 0, 0, value}; }

Scalar parse_number(Tokens &tokens) {
    const bool negative = tokens.accept("-");
    const std::string_view word = tokens.peek(), prefix = word.substr(0, 2);
    Scalar scalar{prefix == "0f" || prefix == "0F" ? Scalar::single : Scalar::real};
    std::from_chars_result parsed{};
    if (scalar.kind == Scalar::single || prefix == "0d" || prefix == "0D") {
        parsed = std::from_chars(word.begin() + 2, word.end(), scalar.value, 16);
    } else if (word.find('.') != std::string_view::npos) {
        double value = 0;
        parsed = std::from_chars(word.begin(), word.end(), value);
        scalar.value = to_word(value);
    } else {
        return number(negative ? -tokens.integer() : tokens.integer());
    }
    if (parsed.ptr != word.end()) refuse_ptx("`", word, "` is not a number");
    tokens.next();
    if (negative) scalar.value ^= 1ULL << (scalar.kind == Scalar::single ? 31 : 63);
    return scalar;
}

struct Kernel {
    LoadedModule &loaded;
    Builder builder;
    std::map<std::string_view, Scalar> names; // special registers and the module's variables
};

// Decodes one function into a kernel, once for each call of it.
class Body {
  public:
    Body(Kernel &kernel, const Function &function, const Body *caller)
        : kernel_(kernel), builder_(kernel.builder), function_(function), caller_(caller),
          tokens_(function.body), scopes_(1) {}

    void bind(const std::vector<Declaration> &parameters, const std::vector<Scalar> &addresses) {
        if (parameters.size() != addresses.size()) refuse_ptx("the call does not fit the function");
        for (size_t i = 0; i < parameters.size(); i++)
            scopes_[0].names[parameters[i].name] = addresses[i];
    }

    void decode() {
        do parse_statement();
        while (scopes_.size() > 1);
        for (const Jump &jump : scopes_[0].jumps) {
            if (jump.label != the_end) refuse_ptx("unknown label ", jump.label);
            builder_.program.code[jump.from].immediate = here();
        }
    }

  private:
    static constexpr std::string_view the_end = "the end";

    struct Jump {
        std::string_view label;
        size_t from;
    };
    struct Family { // %r<count>
        unsigned bits;
        uint64_t count;
    };
    struct Scope {
        std::unordered_map<std::string_view, Scalar> names;
        std::map<std::string_view, Family> families;
        std::unordered_map<std::string_view, int64_t> labels;
        std::vector<Jump> jumps;
    };

    int64_t here() const { return static_cast<int64_t>(builder_.program.code.size()); }

    Scalar new_register(unsigned bits) {
        return {Scalar::in_register, builder_.new_slot(bits), bits};
    }

    void close_scope() {
        const Scope scope = std::move(scopes_.back());
        scopes_.pop_back();
        for (const Jump &jump : scope.jumps) {
            const auto label = scope.labels.find(jump.label);
            if (label == scope.labels.end())
                scopes_.back().jumps.push_back(jump);
            else
                builder_.program.code[jump.from].immediate = label->second;
        }
    }

    void declare_registers() {
        const unsigned bits = parse_type(tokens_).bits;
        do {
            const std::string_view name = tokens_.next();
            if (tokens_.accept("<")) {
                scopes_.back().families[name] = {bits, tokens_.integer()};
                tokens_.expect(">");
            } else {
                scopes_.back().names[name] = new_register(bits);
            }
        } while (tokens_.accept(","));
    }

    // The parameters of a call are local to each lane.
    void declare_variable() {
        const Declaration declared = parse_declaration(tokens_);
        if (declared.space == Space::shared && caller_)
            refuse_ptx("shared memory that is declared in a called function");
        const Space space = declared.space == Space::param ? Space::local : declared.space;
        scopes_.back().names[declared.name] =
            number(space == Space::local || space == Space::shared
                       ? builder_.new_variable(space, declared.size, declared.alignment)
                       : kernel_.loaded.address_of(declared));
    }

    Scalar find_outside(std::string_view name) {
        static constexpr std::string_view specials[] = {"%tid.", "%ntid.", "%ctaid.", "%nctaid."};
        if (name == "WARP_SZ") return number(warp_size);
        const auto special = [&](unsigned kind, unsigned axis) {
            const Scalar scalar = new_register(32);
            builder_.program.special_registers.push_back(
                {static_cast<SpecialRegister::Kind>(kind), axis, scalar.slot});
            return scalar;
        };
        if (name == "%laneid") return special(SpecialRegister::laneid, 0);
        for (unsigned kind = 0; kind < std::size(specials); kind++)
            if (name.substr(0, name.size() - 1) == specials[kind] && name.back() >= 'x')
                return special(kind, name.back() - 'x');
        const auto &variables = kernel_.loaded.module->variables;
        const auto found = variables.find(name);
        if (found == variables.end()) refuse_ptx("unknown name `", name, "`");
        const Declaration &variable = found->second;
        return number(variable.space == Space::shared
                          ? builder_.new_variable(Space::shared, variable.size, variable.alignment)
                          : kernel_.loaded.address_of(variable));
    }

    // A family's registers get their slots as they appear, so that neighbours in time are
    // neighbours.
    Scalar find(std::string_view name) {
        const size_t digits = name.find_last_not_of("0123456789") + 1;
        for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
            if (const auto known = scope->names.find(name); known != scope->names.end())
                return known->second;
            const auto family = scope->families.find(name.substr(0, digits));
            if (family != scope->families.end() &&
                Tokens(name.substr(digits)).integer() < family->second.count)
                return scope->names[name] = new_register(family->second.bits);
        }
        const auto known = kernel_.names.find(name);
        return known != kernel_.names.end() ? known->second
                                            : kernel_.names[name] = find_outside(name);
    }

    Scalar parse_scalar() {
        if (tokens_.at_number()) return parse_number(tokens_);
        if (tokens_.accept("_")) return {};
        const bool negated = tokens_.accept("!");
        Scalar scalar = find(tokens_.next());
        if (negated && scalar.bits != 1) refuse_ptx("only a predicate can be negated");
        scalar.negated = negated;
        if (scalar.kind == Scalar::integer && tokens_.accept("+"))
            scalar.value += tokens_.integer();
        return scalar;
    }

    std::vector<Scalar> parse_list(std::string_view end) {
        std::vector<Scalar> list;
        if (tokens_.accept(end)) return list;
        do list.push_back(parse_scalar());
        while (tokens_.accept(","));
        tokens_.expect(end);
        return list;
    }

    Operand parse_operand() {
        if (tokens_.accept("{")) return {Operand::vector, parse_list("}")};
        const bool is_address = tokens_.accept("[");
        Operand operand{is_address ? Operand::address : Operand::scalar, {parse_scalar()}};
        if (is_address) {
            if (tokens_.accept("+")) operand.offset = static_cast<int64_t>(tokens_.integer());
            tokens_.expect("]");
        } else if (tokens_.accept("|")) {
            operand = {Operand::pair, {operand.parts[0], parse_scalar()}};
        }
        return operand;
    }

    void inline_call() {
        std::vector<Scalar> results, arguments;
        if (tokens_.accept("(")) {
            results = parse_list(")");
            tokens_.expect(",");
        }
        const std::string_view name = tokens_.next();
        if (tokens_.accept(",")) {
            tokens_.expect("(");
            arguments = parse_list(")");
        }
        const auto &functions = kernel_.loaded.module->functions;
        const auto callee = functions.find(name);
        if (callee == functions.end()) refuse_ptx("unknown function ", name);
        for (const Body *body = this; body; body = body->caller_)
            if (&body->function_ == &callee->second) refuse_ptx(name, " is recursive");
        Body body(kernel_, callee->second, this);
        body.bind(callee->second.results, results);
        body.bind(callee->second.parameters, arguments);
        body.decode();
    }

    void branch_if(const Scalar &predicate) {
        builder_.emit(Flow::branch, {predicate.slot}).negated = predicate.negated;
    }

    void jump(std::string_view label, const std::optional<Scalar> &guard) {
        scopes_.back().jumps.push_back({label, builder_.program.code.size()});
        branch_if(guard.value_or(Scalar{Scalar::in_register, builder_.constant(all_lanes, 1)}));
    }

    void parse_instruction(std::string_view opcode, std::optional<Scalar> guard) {
        if (opcode == "bra" || opcode == "bra.uni") return jump(tokens_.next(), guard);
        if (opcode == "ret" || opcode == "ret.uni") return jump(the_end, guard);
        // Lanes whose guard fails branch around the instruction.
        const size_t start = here();
        if (guard) {
            guard->negated = !guard->negated;
            branch_if(*guard);
        }
        if (opcode == "call" || opcode == "call.uni") {
            inline_call();
        } else {
            std::vector<Operand> operands;
            if (tokens_.peek() != ";") {
                do operands.push_back(parse_operand());
                while (tokens_.accept(","));
            }
            Statement statement(builder_, opcode, std::move(operands));
            decode_instruction(statement);
        }
        if (guard) builder_.program.code[start].immediate = here();
    }

    void parse_statement() {
        if (tokens_.accept("{")) return scopes_.push_back({});
        if (tokens_.accept("}")) return close_scope();
        if (tokens_.peek() == ".loc") return tokens_.skip_line();
        builder_.source = tokens_.ahead_to(';');
        if (tokens_.accept(".reg")) {
            declare_registers();
        } else if (tokens_.accept(".pragma")) { // advice on unrolling and the like
            tokens_.next();
        } else if (tokens_.peek().substr(0, 1) == ".") {
            declare_variable();
        } else {
            std::optional<Scalar> guard;
            if (tokens_.accept("@")) guard = parse_scalar();
            if (guard && guard->bits != 1) refuse_ptx("a guard must be a predicate");
            const std::string_view word = tokens_.next();
            if (tokens_.accept(":")) {
                scopes_.back().labels[word] = here();
                return;
            }
            parse_instruction(word, guard);
        }
        tokens_.expect(";");
    }

    Kernel &kernel_;
    Builder &builder_;
    const Function &function_;
    const Body *caller_;
    Tokens tokens_;
    std::vector<Scope> scopes_;
};

Program decode(LoadedModule &loaded, const Function &function) {
    Kernel kernel{loaded, {}, {}};
    Builder &builder = kernel.builder;
    builder.program.name = function.name;
    builder.program.most_threads = function.most_threads;
    builder.program.parameter_count = function.parameters.size();
    std::vector<Scalar> addresses;
    addresses.reserve(function.parameters.size());
    for (const Declaration &parameter : function.parameters)
        addresses.push_back(
            number(builder.new_variable(Space::param, parameter.size, parameter.alignment)));
    try {
        Body body(kernel, function, nullptr);
        body.bind(function.parameters, addresses);
        body.decode();
    } catch (const Error &error) {
        fail(error.code, error.what(), "\n  in ", function.name, ", at `", builder.source, "`");
    }
    builder.emit(Flow::exit, {});
    return std::move(builder.program);
}

} // namespace

Program &LoadedModule::program_of(const Function &kernel) {
    const auto known = programs_.find(kernel.name);
    return known != programs_.end() ? known->second
                                    : programs_[kernel.name] = decode(*this, kernel);
}

uint64_t LoadedModule::address_of(const Declaration &variable) {
    uint64_t &address = addresses_[variable.name];
    if (address) return address;
    Region &region =
        memory_.allocate(variable.space == Space::constant ? Region::constant : Region::device,
                         variable.size, context_);
    address = region.base;
    std::memset(region.at(address), 0, region.size);
    region.set_written(address, region.size, true);

    Tokens tokens(variable.initializer);
    tokens.accept("{");
    for (uint64_t next = address; !tokens.peek().empty() && !tokens.accept("}");
         tokens.accept(",")) {
        uint64_t value = 0;
        if (tokens.at_number()) {
            value = parse_number(tokens).value;
        } else {
            if (tokens.accept("generic")) tokens.expect("(");
            const auto other = module->variables.find(tokens.next());
            if (other == module->variables.end()) refuse_ptx("cannot initialize ", variable.name);
            tokens.accept(")");
            value = address_of(other->second) + (tokens.accept("+") ? tokens.integer() : 0);
        }
        if (!region.holds(next, variable.element_bytes)) refuse_ptx(variable.name, " overflows");
        std::memcpy(region.at(next), &value, variable.element_bytes);
        next += variable.element_bytes;
    }
    return address;
}

// NOLINTEND(misc-no-recursion)

} // namespace standin

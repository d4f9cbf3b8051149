#include "server/api.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <new>
#include <utility>

#include "base/log.h"
#include "server/api_error.h"
#include "server/api_keys.h"
#include "server/constraints.h"
#include "server/routes.h"
#include "text/grammar.h"

namespace nybble::server {
namespace {

// A page cannot read its refusal, so the log tells the operator. A page must not fill the log.
constexpr size_t kLoggedRefusals = 16;

HttpResponse refusal(const HttpRequest& request, const ApiError& error) {
  return error_response(
      error, request.path.starts_with("/v1/messages") ? anthropic_error_body : error_body);
}

ServedModel hurried(ServedModel model) {
  model.compiles_grammars = false;
  return model;
}

}  // namespace

Api::Api(Engine& engine, ServedModel model, ApiOptions options)
    : model_(std::move(model)),
      hurried_model_(hurried(model_)),
      options_(std::move(options)),
      pages_(options_.pages),
      metrics_(model_.names.front(), engine.info(), options_.prefix_caching),
      admission_(engine, metrics_, options_.admission, model_.defaults.max_new_tokens) {
  const auto generating = [this](auto read) {
    return [this, read](const HttpRequest& request, const Field& body, const Wake& wake) {
      GenerationJob generation = read(body, request.on_slow_worker ? model_ : hurried_model_);
      generation.arrival = request.arrival;
      if (const auto key = find_key(request, options_.keys)) {
        for (Request& choice : generation.choices) {
          choice.cache_salt = salt_for_key(*key, choice.cache_salt);
        }
      }
      return admission_.admit(std::move(generation), wake);
    };
  };
  const auto answering = [this](auto answer) {
    return [this, answer](const HttpRequest&, const Field& body, const Wake&) {
      return reply_now(json_response(answer(body, model_)));
    };
  };
  const auto models = [created = std::time(nullptr)](const Field& /*body*/,
                                                     const ServedModel& served) {
    return list_models(served, created);
  };
  const auto health = [this](const HttpRequest&, const Field&, const Wake&) {
    admission_.check_health();
    return reply_now({});
  };
  const auto metrics = [this, &engine](const HttpRequest&, const Field&, const Wake&) {
    return reply_now(metrics_.report(engine.stats(), admission_.logprob_bytes()));
  };
  routes_ = {
      {"POST", "/v1/chat/completions", generating(read_chat_completion)},
      {"POST", "/v1/completions", generating(read_completion)},
      {"POST", "/v1/responses", generating(read_response)},
      {"POST", "/v1/messages", generating(read_anthropic_message)},
      {"POST", "/v1/messages/count_tokens", answering(count_anthropic_tokens)},
      {"GET", "/tokenizer_info", answering(tokenizer_info)},
      {"POST", "/tokenize", answering(tokenize)},
      {"POST", "/detokenize", answering(detokenize)},
      {"GET", "/v1/models", answering(models)},
      {.method = "GET", .path = "/health", .serve = health, .needs_key = false},
      {.method = "GET", .path = "/metrics", .serve = metrics, .needs_key = false},
  };
}

void Api::stop() {
  if (model_.grammars != nullptr) model_.grammars->interrupt();
}

HttpHeaders Api::common_headers(const HttpRequest& request) {
  if (pages_.refusal(request)) return {{"Vary", "Origin"}};
  return cors_headers(request, options_.cors, pages_.allows_any_origin());
}

std::optional<HttpResponse> Api::screen(const HttpRequest& request) {
  if (const auto error = pages_.refusal(request)) {
    if (refused_pages_++ < kLoggedRefusals) log_warning("refused a request: {}", error->what());
    return refusal(request, *error);
  }
  if (auto answer = answer_preflight(request, options_.cors)) return answer;
  const Route* route = find_route(request.path);
  const bool open = options_.keys.empty() || (route != nullptr && !route->needs_key);
  if (!open && !find_key(request, options_.keys)) {
    return refusal(request,
                   {401, "the API key is missing or wrong; send Authorization: Bearer KEY"});
  }
  if (route == nullptr) {
    return refusal(request, {404, format_text("there is no route {}", abridged(request.path))});
  }
  if (route->method != request.method) {
    HttpResponse response =
        refusal(request, {405, format_text("{} takes {}, not {}", route->path, route->method,
                                           abridged(request.method))});
    response.headers.emplace_back("Allow", route->method);
    return response;
  }
  if (draining_ && request.path != "/metrics") return refusal(request, stopping_error());
  return std::nullopt;
}

std::unique_ptr<Reply> Api::handle(const HttpRequest& request, Wake wake) {
  try {
    const Json json = request.method == "POST"
                          ? parse_json_object(request.body, "the request's body")
                          : Json::object();
    const Field body(json);
    check_model_name(body["model"]);
    return find_route(request.path)->serve(request, body, wake);
  } catch (const NewGrammar&) {
    return nullptr;
  } catch (const ApiError& error) {
    return reply_now(refusal(request, error));
  } catch (const Error& error) {
    return reply_now(refusal(request, {400, error.what()}));
  } catch (const std::bad_alloc&) {
    return reply_now(refusal(request, memory_error()));
  } catch (const std::exception& error) {
    log_line(LogLevel::error, format_text("{} failed: {}", request.path, error.what()));
    return reply_now(refusal(request, {500, error.what()}));
  }
}

const Api::Route* Api::find_route(std::string_view path) const {
  const auto route = std::find_if(routes_.begin(), routes_.end(),
                                  [&](const Route& candidate) { return candidate.path == path; });
  return route == routes_.end() ? nullptr : &*route;
}

void Api::check_model_name(const Field& name) const {
  const std::string wanted = name.text().value_or("");
  if (wanted.empty() || std::count(model_.names.begin(), model_.names.end(), wanted) > 0) return;
  throw ApiError(404,
                 format_text("the model {} does not exist; this server has {}",
                             json_string(abridged(wanted)), json_string(model_.names.front())),
                 "model");
}

}  // namespace nybble::server
